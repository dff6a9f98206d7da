"""Shortens the imports of the generator and the learner, which take longer than a step. Import this first."""

import sys

from tests.support import short_lived  # noqa: F401 (it spares most garbage collection)

# transformers imports these if it can. The first two have only CUDA kernels, and the run needs none of the rest.
sys.modules.update(dict.fromkeys(["mamba_ssm", "causal_conv1d", "scipy", "sklearn", "torchao"]))
