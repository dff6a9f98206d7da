import pytest

from tests.jobs import trees
from tests.jobs.conftest import figures
from tests.jobs.prime import environments
from tests.jobs.prime.job import Job, serve, write_checkpoint


@pytest.fixture(scope="session")
def venvs(tmp_path_factory):
    if why := trees.lacking("prime-rl"):
        pytest.skip(why)
    environments.create(folder := tmp_path_factory.mktemp("environments"))
    return folder


@pytest.fixture(scope="module")
def server(venvs, tmp_path_factory, request):
    """vLLM for the module's `SERVED`: the kind of toy, its dtype, and the variables of vLLM's environment."""
    kind, dtype, variables = request.module.SERVED
    folder = tmp_path_factory.mktemp("vllm")
    with serve(venvs, write_checkpoint(folder / kind, kind, dtype), dtype, folder, **variables) as running:
        yield running


@pytest.fixture(scope="module")
def new_job(server, tmp_path_factory):
    jobs = {}

    def new(name, steps, **options):
        jobs[name] = Job(server, tmp_path_factory.mktemp("job") / "run", steps, **options)
        return jobs[name]

    yield new
    for name, job in jobs.items():
        if found := job.mismatch():
            figures.append(f"Prime-RL, {name}, mismatch KL: " + ", ".join(f"{k} {kl:.0e}" for k, kl in found.items()))
