import pytest

from infercore import ConfigError, Shard


def test_a_shard_knows_its_place():
    first, middle, last = Shard("m", 0, 2, 8), Shard("m", 3, 3, 8), Shard("m", 4, 7, 8)
    assert [shard.is_first_layer() for shard in (first, middle, last)] == [True, False, False]
    assert [shard.is_last_layer() for shard in (first, middle, last)] == [False, False, True]
    assert [shard.get_layer_count() for shard in (first, middle, last)] == [3, 1, 4]


def test_shards_overlap_when_they_share_a_layer_of_one_model():
    assert Shard("m", 0, 3, 8).overlaps(Shard("m", 3, 7, 8))
    assert not Shard("m", 0, 2, 8).overlaps(Shard("m", 3, 7, 8))
    assert not Shard("m", 0, 3, 8).overlaps(Shard("other", 0, 3, 8))


def test_a_shard_survives_a_dict():
    shard = Shard("m", 1, 2, 8)
    assert Shard.from_dict(shard.to_dict()) == shard
    with pytest.raises(ConfigError, match="n_layers"):
        Shard.from_dict({"model_id": "m", "start_layer": 0, "end_layer": 1})


@pytest.mark.parametrize("fields", [("m", -1, 2, 8), ("m", 3, 2, 8), ("m", 0, 8, 8), ("m", 0.0, 1, 8), ("", 0, 1, 8)])
def test_an_impossible_shard_is_refused(fields):
    with pytest.raises(ConfigError):
        Shard(*fields)
