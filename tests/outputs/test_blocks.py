import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import names, transformer

from initwatch.display.blocks import depths, typical
from initwatch.wording import shared_prefix

any_names = st.lists(
    st.lists(st.sampled_from(["0", "1", "2", "10", "a", "b", "c", "²", "*"]), max_size=4).map(".".join),
    unique=True,
    max_size=60,
)


def repeated(stack, count, roles):
    return [f"{stack}{block}.{role}" for block in range(count) for role in roles.split()]


def test_a_block_takes_one_position_and_the_other_layers_keep_theirs():
    placed = depths(tuple(transformer(0, blocks=3).layers))
    assert placed.stops == ["model.embed_tokens", *(f"model.layers.{i}" for i in range(3)), "model.norm", "lm_head"]
    assert placed.stacks[0].roles["q_proj"] == [[f"model.layers.{i}.self_attn.q_proj"] for i in range(3)]


@pytest.mark.parametrize(
    ("layers", "roles"),
    [
        (names(40), []),
        ([str(i) for i in range(40)], []),
        (repeated("", 4, "0 1 2"), ["0 1 2"]),
        (["0", *repeated("1.layers.", 4, "attn fc1 fc2"), "2"], ["attn fc1 fc2"]),
        (repeated("h.", 2, "attn.output.dense output.dense norm"), ["attn.output.dense output.dense norm"]),
        (repeated("encoder.", 3, "q k v") + repeated("decoder.", 3, "q k v cross"), ["q k v", "q k v cross"]),
        (repeated("h.", 3, "q gate " + " ".join(f"experts.{i}.up" for i in range(64))), ["q gate up"]),
        (repeated("h.", 2, "q k gate " + " ".join(repeated("experts.", 8, "up act down"))), ["q k gate up act down"]),
        (repeated("stages.0.blocks.", 6, "a b c") + repeated("stages.1.blocks.", 2, "a b c"), ["a b c", "a b c"]),
        (repeated("h.", 2, "mlp.0 mlp.1 attn.0"), ["mlp.0 mlp.1 attn.0"]),
    ],
)
def test_roles(layers, roles):
    assert [" ".join(stack.roles) for stack in depths(tuple(layers)).stacks] == roles


@given(any_names, st.integers(0, 4))
def test_every_layer_has_one_place_and_one_role(others, count):
    layers = list(dict.fromkeys([*repeated("a.", count, "a b c 0.a 0.b 1.a"), *others]))
    placed = depths(tuple(layers))
    listed = [name for members in placed.by_role().values() for name in members]
    assert sorted(listed) == sorted(placed.position) and set(layers) <= set(listed)


@given(any_names)
def test_names_stay_apart_without_their_shared_prefix(endings):
    layers = [f"model.a.{ending}" for ending in endings if ending]
    prefix = shared_prefix(layers)
    assert len({name.removeprefix(prefix) for name in layers} - {""}) == len(layers)
    assert prefix.startswith("model.") == (len(layers) > 1)


def test_the_typical_value_hides_no_nan():
    assert typical([3.0, None, 1.0, 2.0]) == 2 and typical([None]) is None and math.isnan(typical([1.0, math.nan, 2.0]))
