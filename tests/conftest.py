import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_scratch_directory(tmp_path, monkeypatch):
    """Default log directories land in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
