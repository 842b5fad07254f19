# Good results in few epochs. Whatever no rule sets keeps its default from TrainConfig.

# The built-in data train a small network from scratch, so that nothing is downloaded.
- when: {dataset: [builtin], backbone: [unset], model: [transfg, trs_deit]}
  set: {backbone: vit_tiny_patch16_224, pretrained: false}
- when: {dataset: [builtin], backbone: [unset], model: [baran]}
  set: {backbone: resnext50_32x4d, pretrained: false, options: {resnext29: true}}
- when: {dataset: [builtin], backbone: [unset]}
  set: {backbone: resnet10t, pretrained: false}
- when: {dataset: [builtin]}
  set: {image_size: 64, resize_ratio: 1.125, epochs: 6}

# AdamW's steps do not scale with the weights, so the backbone's rate follows how they were trained.
- set: {lr: 1.0e-4, head_lr: 2.0e-3}
- when: {weights: &lamb ["*.a1_*", "*.a1h_*", "*.a2_*", "*.a3_*"]}  # trained with LAMB, which leaves large weights
  set: {lr: 1.0e-3}
- when: {weights: *lamb, model: [plain, se]}  # and small mean features, which are all that these heads see
  set: {head_lr: 5.0e-3}
- when: {weights: ["vit_*", "deit*", "beit*", "eva*", "swin*", "vgg*"]}
  set: {lr: 5.0e-5}
- when: {weights: [none]}
  set: {lr: 1.0e-3}

# Early stages need not change for photographs, and take half of a step.
- when: {weights: ["resnet*", "resnext*"]}
  set: {frozen_stages: 2}
- when: {model: [bpr_rpn]}  # its new gates in those stages must learn
  set: {frozen_stages: 0}
- when: {weights: ["resne*.tv_in1k"]}  # averaging settles the weights as a falling rate would, and sooner
  set: {schedule: constant, average: 0.5}

- when: {model: [bcnn]}
  set: {head_lr: 5.0e-3, phases: [{share: 1, freeze_backbone: true}, {share: 5}]}
- when: {model: [cse], weights: ["*.*"]}  # max-pooled features are large
  set: {head_lr: 5.0e-4}
- when: {model: [baran]}
  set: {head_lr: 1.0e-3, options: {pooling: avg}}
# A small batch's statistics spoil pretrained features, and its deep head is slow to repair them.
- when: {model: [baran], weights: ["*.*"]}
  set: {frozen_statistics: true}
- when: {model: [baran], weights: *lamb}
  set: {lr: 2.0e-4}
- when: {model: [cross_x]}  # three classifiers add up; averaging is the paper's choice for all data but birds
  set: {head_lr: 1.0e-3, options: {shallow_pool: avg}}
- when: {model: [nts_net, bpr_rpn]}
  set: {options: {proposal_norm: true, dropout: 0}}
- when: {model: [cal]}  # its features are scaled by 100
  set: {head_lr: 2.0e-4}
- when: {model: [mc_loss], weights: [none]}
  set: {options: {mc_weight: 1.5}}
