import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs import datasets, models, trees
from tests.jobs.container import Container
from tests.jobs.job import Job

figures = []


@pytest.fixture(scope="session")
def container(tmp_path_factory):
    if trees.lacking():
        pytest.skip("needs the upstream source trees: `scripts/test --jobs` says which")
    made = Container(tmp_path_factory.mktemp("container"))
    made.lay_out()
    made.install_package()
    return made


@pytest.fixture(scope="session")
def inputs(container, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, write in models.WRITERS.items():
        write(folder / name)
    for name in datasets.KINDS:
        datasets.write(folder / name, name)
    return folder


@pytest.fixture
def new_job(container, inputs, tmp_path, request):
    jobs = []

    def new(recipe, name="job"):
        jobs.append(Job(container, inputs, recipe, tmp_path / name))
        return jobs[-1]

    yield new
    for job in jobs:
        if job.dumps():
            figures.append(f"{request.node.name}, {job.folder.name}: {job.range_of_errors()}")


@pytest.fixture
def train(new_job):
    """Trains a recipe once in each of these modes, as many at once as there are cores. Every job must end well."""

    def run(recipe, *modes):
        jobs = [new_job(recipe, mode) for mode in modes]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(Job.train, jobs, modes))
        for job in jobs:
            job.assert_ended_well()
        return jobs

    return run


def pytest_terminal_summary(terminalreporter):
    if figures:
        terminalreporter.section("each kind of row's log-prob error, from its best step to its worst")
        terminalreporter.write_line("\n".join(figures))
