"""How the objective is compiled, and where the result is kept."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fgvc_fast import ops
from fgvc_fast.config import TrainConfig
from fgvc_fast.files import user_cache
from fgvc_fast.models import Objective

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def compile_objective(objective: Objective[Any], cuda_graphs: bool = False) -> Any:
    """Compile the whole objective, losses included, as one graph of static shapes."""
    torch.compiler.reset()  # graphs of earlier phases and runs count towards the compiler's limit
    return torch.compile(objective, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


def _ops_digest() -> str:
    """Torch's cache knows a custom op by name alone, and would replay its old backward pass after an upgrade."""
    sources = sorted(Path(ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@contextmanager
def compiler_settings(config: TrainConfig) -> Iterator[None]:
    """The context in which a run's compiled steps are taken."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    with ExitStack() as stack:
        # Torch's own choice is a temporary folder, which a cluster empties before the job that resumes. The images'
        # cache would not do either: users may share it, and this one holds code.
        if cache_dir() == default_cache_dir():
            folder = user_cache("compiled")
            with suppress(OSError):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                stack.callback(os.environ.update, {CACHE_VARIABLE: cache_dir()})
                os.environ[CACHE_VARIABLE] = str(folder)
        compiler: Any = torch.compiler.config
        stack.enter_context(compiler.patch(cache_key_tag=compiler.cache_key_tag + _ops_digest()))
        # A graph for each image size, and the same graph whatever the number of ranks.
        limit = dynamo.recompile_limit + len(config.image_scales)
        stack.enter_context(dynamo.patch(recompile_limit=limit, optimize_ddp=False))
        stack.enter_context(autograd.patch(backward_pass_autocast="off"))  # as in eager mode
        yield
