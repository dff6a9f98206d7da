"""Our warnings must be seen in processes whose logging another project has turned down."""

import pytest

from tests.support.processes import run_python

WARN = """
import logging
from nemo_automodel_patch import errors
{before}
logging.getLogger("another").warning("a plain warning")
errors.log("100% ours", error=KeyError("the cause"))
"""
VLLM_SERVER = "import vllm.entrypoints.cli.serve"
SECOND_RANK = """
import os
from nemo_automodel.components.loggers.log_utils import setup_logging
os.environ["RANK"] = "1"
setup_logging()
"""


def shown(before):
    return run_python(WARN.format(before=before)).stderr


@pytest.mark.parametrize(
    "before",
    [
        pytest.param(VLLM_SERVER, id="vllm serve", marks=pytest.mark.one_vllm),
        pytest.param(SECOND_RANK, id="AutoModel's second rank", marks=pytest.mark.automodel),
        pytest.param("logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR')", id="a quiet handler"),
    ],
)
def test_a_warning_is_shown_where_a_plain_one_is_lost(before):
    text = shown(before)
    assert "a plain warning" not in text
    assert text.count("100% ours") == text.count("KeyError: 'the cause'") == 1


def test_a_warning_goes_through_logging_where_that_shows_it():
    text = shown("logging.basicConfig()")
    assert text.count("100% ours") == text.count("WARNING:nemo_automodel_patch:100% ours") == 1


def test_a_level_on_our_own_logger_hides_a_warning():
    text = shown("logging.getLogger('nemo_automodel_patch').setLevel('ERROR')")
    assert "a plain warning" in text and "ours" not in text
