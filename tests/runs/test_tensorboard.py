import math

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tests.run_folders import results

pytestmark = pytest.mark.draws


def test_tensorboard_has_training_curves_metrics_by_layer_and_the_points(fit):
    folder = fit("--data.limit", 100)
    run = results(folder)
    events = EventAccumulator(str(folder)).Reload()

    for layer, final in enumerate(run["training"]["objective"]):
        curve = events.Scalars(f"training_objective/layer_{layer:02d}")
        assert [each.step for each in curve] == list(range(run["training"]["iterations"] + 1))
        assert (curve[0].value, curve[-1].value) == pytest.approx((math.log(2), final))
    for metric in ("accuracy", "f1", "auc"):
        by_layer = {each.step: each.value for each in events.Scalars(f"by_layer/{metric}")}
        assert by_layer == pytest.approx(dict(enumerate(run[metric])))
    assert events.Tags()["images"] == ["curve"]

    hparams = {
        tag: HParamsPluginData.FromString(content)
        for tag, content in events.PluginTagToContent("hparams").items()
    }
    settings = hparams["_hparams_/session_start_info"].session_start_info.hparams
    assert settings["dataset"].string_value == "geography"
    columns = {info.name.tag for info in hparams["_hparams_/experiment"].experiment.metric_infos}
    for name in ("jump", "converge", "peak", "comprehension", "saturation"):
        assert f"points/{name}_layer" in columns
        (logged,) = events.Scalars(f"points/{name}_layer")
        expected = run[name]["layer"] if run[name] else math.nan
        assert logged.value == pytest.approx(expected, nan_ok=True)
