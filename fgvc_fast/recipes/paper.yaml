# The published settings. docs/models.md lists where they are reconstructed or changed.

- set: {optimizer: sgd, warmup: 0, resize_ratio: 1.34}  # 600 pixels, cropped to 448

# plain and se are the baselines of the CSE paper.
- when: {model: [plain, se, cse]}
  set: {epochs: 150, batch_size: 32, lr: 0.001, weight_decay: 5.0e-4, schedule: step, decay_every: 30}
- when: {model: [plain, se, cse], dataset: [dogs]}
  set: {resize_ratio: 1}

- when: {model: [osme_mamc]}
  set:
    epochs: 60
    batch_size: 10
    lr: 0.001
    weight_decay: 0
    schedule: step
    decay_every: 0.6
    decay_factor: 0.96
    options: {grid: full}

- when: {model: [cross_x]}
  set: {epochs: 30, batch_size: 32, lr: 0.01, weight_decay: 0, schedule: milestones, decay_at: [0.5, 0.8333]}
- when: {model: [cross_x], dataset: [cars]}
  set: {resize_ratio: 1, options: {shallow_pool: avg, c3s_weights: [1, 0.25, 1]}}
- when: {model: [cross_x], dataset: [aircraft]}
  set: {options: {shallow_pool: avg, c3s_weights: [0.5, 0.1, 0.5]}}
- when: {model: [cross_x], dataset: [dogs]}
  set: {lr: 0.001, resize_ratio: 1, options: {shallow_pool: avg, fusion: false, c3s_weights: [0.01, 0.01, 0]}}

- when: {model: [bcnn]}
  set:
    epochs: 80
    batch_size: 64
    lr: 0.01
    weight_decay: 1.0e-5
    resize_ratio: 1
    keep_aspect: true
    phases: [{share: 55, freeze_backbone: true, lr_scale: 100, weight_decay: 1.0e-8}, {share: 25}]

- when: {model: [mc_loss]}
  set: {epochs: 150, batch_size: 32, lr: 0.005, head_lr: 0.05, weight_decay: 5.0e-4, schedule: step, decay_factor: 0.8}

- when: {model: [baran], backbone: [unset]}
  set: {backbone: resnext50_32x4d.tv_in1k}
- when: {model: [baran]}
  set:
    epochs: 300
    batch_size: 32
    lr: 1.0e-4
    head_lr: 0.01
    weight_decay: 5.0e-4
    schedule: milestones
    decay_at: [0.5, 0.75]
    augment: [flip, vertical_flip, affine, blur, noise]
    options: {resnext29: true}

- when: {model: [mc_loss, baran], weights: [none]}
  set: {image_size: 224, epochs: 300, lr: 0.1, head_lr: 0.1, schedule: milestones, decay_at: [0.5, 0.75], decay_factor: 0.1}
- when: {model: [mc_loss], weights: [none]}
  set: {resize_ratio: 1.036, options: {mc_weight: 1.5, channels: 600}}

- when: {model: [nts_net]}
  set: {epochs: 500, batch_size: 16, lr: 0.001, weight_decay: 1.0e-4, schedule: milestones, decay_at: [0.12, 0.2]}
- when: {model: [bpr_rpn]}
  set: {epochs: 150, batch_size: 12, lr: 0.001, weight_decay: 1.0e-4, schedule: step, decay_every: 60}

# 10,000 steps of 64 images, the first 500 to warm up.
- when: {model: [transfg]}
  set: {epochs: 107, batch_size: 64, lr: 0.03, weight_decay: 0, warmup: 0.05, clip_grad_norm: 1, options: {dropout: 0.1}}
- when: {model: [transfg], dataset: [cars]}
  set: {epochs: 79, augment: [crop, flip, auto_augment]}
- when: {model: [transfg], dataset: [aircraft]}
  set: {epochs: 96}
- when: {model: [transfg], dataset: [dogs]}
  set: {epochs: 53, lr: 0.003}

# The printed rates, 0.003 and 0.0005, scaled by batch / 512 as DeiT's script does.
- when: {model: [trs_deit]}
  set:
    optimizer: adamw
    epochs: 100
    batch_size: 8
    lr: 4.7e-5
    warmup: 0.05
    weight_decay: 0.05
    schedule: step
    decay_every: 30
    augment: [crop, flip, sharpness]
    options: {drop_path: 0.1, label_smoothing: 0.1}
- when: {model: [trs_deit], dataset: [dogs]}
  set: {lr: 7.8e-6, options: {alpha: 0.1}}

- when: {model: [cal]}
  set:
    epochs: 160
    batch_size: 16
    lr: 0.001
    weight_decay: 1.0e-5
    schedule: exponential
    decay_every: 2
    decay_factor: 0.9
    resize_ratio: 1.143
    augment: [crop, flip, colour]
    options: {test_views: 8}
