import json

import pytest

from infercore import ModelError
from infercore.models.headers import Entry, parse_header


def header(name="a", shape=(2, 3), offsets=(8, 32)):
    return json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": offsets}}).encode()


def test_an_entry_is_placed_from_the_start_of_the_file():
    assert parse_header("f", header()) == {"a": Entry("F32", (2, 3), 8 + len(header()) + 8, 24)}


@pytest.mark.parametrize(
    "change",
    [
        {"offsets": [0.5, 10**400]},
        {"offsets": [2**45, 2**45 + 24]},
        {"offsets": [32, 8]},
        {"shape": [0, 2**40, 2**40], "offsets": [0, 0]},
        {"shape": [1] * 70, "offsets": [0, 4]},
        {"name": "\ud800"},
    ],
    ids=["no float holds it", "no seek reaches it", "backwards", "vast and empty", "too many axes", "no UTF-8"],
)
def test_an_entry_that_no_file_or_array_could_hold_is_damage(change):
    with pytest.raises(ModelError, match="The header of f is damaged"):
        parse_header("f", header(**change))
