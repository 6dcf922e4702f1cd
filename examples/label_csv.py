"""Label a CSV of reviews at the batch API's price, add a review, and pay only for that one."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import seawall
from seawall.lab import Answer, Batches, Provider, SimulatedTransport

CONFIG = {
    "endpoints": {
        "smart": {"base_url": "http://provider.test/v1", "price": {"input": 2, "output": 8}}
    }
}
REVIEWS = """id,review
007,"Cheap, and it works"
008,It broke in a day
009,Still works after a year
"""


@dataclass
class Label:
    sentiment: Literal["for", "against"]


def model(request):
    """Stands in for a real one."""
    return Answer(json.dumps({"sentiment": "against" if "broke" in request.prompt else "for"}))


def label(runtime, folder):
    rows = runtime.map(
        folder / "reviews.csv",
        "Is this review for or against the product?\n{review}",
        output=Label,
        max_tokens=50,
        resume=folder / "labels",
        within=12 * 3600,  # this provider's batches end at once; a real one's may take hours
    )
    rows.save(folder / "labelled.csv")
    return rows


provider = Provider(default=model, batches=Batches(time=0, validation=0))
transport = SimulatedTransport({"provider.test": provider})

with (
    tempfile.TemporaryDirectory() as name,
    seawall.open_runtime_sync(CONFIG, transport=transport) as runtime,
):
    folder = Path(name)
    (folder / "reviews.csv").write_text(REVIEWS)
    label(runtime, folder)

    (folder / "reviews.csv").write_text(REVIEWS + "010,The lid broke\n")
    rows = label(runtime, folder)

    for row in rows.to_dicts():
        print(row["id"], row["sentiment"])
    tiers = [tier for tier, _ in provider.paid]
    print(f"{tiers.count('batch')} of {len(tiers)} answers came in batches, for ${rows.cost:.6f}.")
