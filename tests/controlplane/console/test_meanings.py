import json
import re

from tests.support.needs import ROOT


def test_the_console_has_words_for_each_feature_of_the_ranker():
    rankers = json.loads((ROOT / "retrieval_svc/ranking/weights.json").read_text())
    features = {name for ranker in rankers.values() for weights in ranker.values() for name in weights}
    script = (ROOT / "controlplane/console/static/parts/meanings.js").read_text()
    assert set(re.findall(r"^  (\w+): ", script, re.MULTILINE)) == features
