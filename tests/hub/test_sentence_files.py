import pytest
from huggingface_hub import constants
from transformers import AutoModel

from hf_incremental import CheckpointError, attach_ssfn_head
from tests.hub.server import CUT
from tests.ssfn.sentence_models import WIDTH, dense, pooling, write_encoder


def published(hub, folder):
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    hub.create("ann/encoder", private=False).commit(files)
    return AutoModel.from_pretrained("ann/encoder")


@pytest.mark.parametrize(
    ("file", "fault"), [("1_Pooling/config.json", 503), ("modules.json", CUT), ("2_Dense/model.safetensors", 403)]
)
def test_a_failed_download_is_not_an_absent_file(hub, tmp_path, file, fault):
    model = published(hub, write_encoder(tmp_path / "source", pooling(pooling_mode="cls"), dense(WIDTH, 8)))
    hub.faults[file] = fault
    with pytest.raises(CheckpointError, match=f"{file} of ann/encoder could not be fetched"):
        attach_ssfn_head(model)
    hub.faults.clear()
    config = attach_ssfn_head(model).config
    assert (config.pooling, config.projection[0]["out_features"]) == ("cls", 8)
    hub.faults[""] = 503
    assert attach_ssfn_head(model).config.to_dict() == config.to_dict()


def test_a_plain_encoder_needs_no_hub_once_it_is_cached(hub, encoder, monkeypatch, caplog):
    model = published(hub, encoder)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert attach_ssfn_head(model).config.pooling == "mean"
    assert "offline copy of ann/encoder has no modules.json" in caplog.text
    attach_ssfn_head(model)
    hub.faults[""] = 503
    assert attach_ssfn_head(model).config.pooling == "mean"


def test_a_mirrors_plain_404_is_an_absent_file(hub, encoder):
    model = published(hub, encoder)
    hub.faults["modules.json|1_Pooling"] = 404
    assert attach_ssfn_head(model).config.pooling == "mean"
