"""FLOP counters and attribution tools give a converted model the stock model's answer."""

import pytest
from networks import Network, assert_close, image, pair
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")


def test_thop():
    stock, model = pair()
    profile = pytest.importorskip("thop").profile
    count = profile(stock, (image(),), verbose=False)
    assert profile(model, (image(),), verbose=False) == count
    assert min(count) > 0


@pytest.mark.parametrize("backend", ["pytorch", "aten"])
def test_ptflops(backend):
    network = Network()
    if backend == "pytorch":  # which counts torch's pools twice, as layers and as functions
        network.largest = network.mean = nn.Identity()
    stock, model = pair(network)
    library = pytest.importorskip("ptflops")

    def count(model):
        return library.get_model_complexity_info(
            model, (3, 12, 14), print_per_layer_stat=False, as_strings=False, backend=backend
        )

    assert count(model) == count(stock)
    assert min(count(stock)) > 0


@pytest.mark.parametrize(
    "method", ["LRP", "DeepLift", "IntegratedGradients", "GuidedBackprop", "Saliency"]
)
def test_captum(method):
    layers = nn.Conv2d(3, 4, 3, dilation=2), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.features, self.head = nn.Sequential(*layers), nn.Linear(16, 2)

        def forward(self, x):
            return self.head(self.features(x).flatten(1))

    stock, model = pair(Classifier().double().eval())
    attribution, x = getattr(pytest.importorskip("captum.attr"), method), image().double()
    expected = attribution(stock).attribute(x, target=1)
    assert_close(attribution(model).attribute(x, target=1), expected, 1e-6)
