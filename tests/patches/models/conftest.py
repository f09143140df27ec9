import functools

import pytest

from harness import families


@pytest.fixture(scope="session")
def small(host):
    """A function from a name in `harness.families` to its architecture and a loaded model."""

    @functools.cache
    def load(name):
        architecture = getattr(families, name)
        if not architecture.is_known():
            pytest.skip(f"this version of ComfyUI has no {architecture.kind}")
        return architecture, architecture.load(host, name)

    return load


@pytest.fixture
def report(host):
    """A function that gives a model's report, as the lines under each title."""

    def sections(model):
        text = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]
        return {title: lines for title, *lines in (paragraph.split("\n  ") for paragraph in text.split("\n\n"))}

    return sections
