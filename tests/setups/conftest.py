import pytest

pytest.register_assert_rewrite("setups.harness", "setups.fitting")
