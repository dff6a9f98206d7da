"""The `vllm.general_plugins` entry point, for installs whose start-up hook does not run."""

from ...activation.control import apply


def register() -> None:
    apply()
