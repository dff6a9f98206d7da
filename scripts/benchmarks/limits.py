"""Where healthy rounding and faults put a trained tower's features, beside the limit of the job's probe."""

from common import show, verdict

from nemo_automodel_patch.rollout import ImageSettings, probe
from tests.support import trained_tower


def main() -> None:
    pixels = probe.probe_pixels(ImageSettings())
    room, excess = [], []
    for repository in (trained_tower.SMALL, trained_tower.VIT, trained_tower.DINO):
        encoder = trained_tower.Encoder(repository)
        weights, features = encoder.state_dict(), encoder(pixels)
        limits = {
            "the limit on AutoModel": probe.limit(probe.gap(features, encoder.in_float32(pixels))),
            "the limit on Megatron": probe.limit(probe.gap(encoder(probe.nudged(pixels)), features)),
        }
        healthy = {
            "float32": probe.gap(encoder.in_float32(pixels), features),
            "eager attention": probe.gap(encoder.with_eager_attention(pixels), features),
            "four ranks": probe.gap(encoder.on_four_ranks(pixels), features),
        }
        faults = {
            "fp8": probe.gap(encoder.features(pixels, trained_tower.in_fp8(weights)), features),
            "no last bias": probe.gap(encoder.features(pixels, trained_tower.without_last_bias(weights)), features),
        }
        show(repository, {name: f"{gap:.2%}" for name, gap in (healthy | limits | faults).items()})
        room.append(min(limits.values()) / max(healthy.values()))
        excess.append(min(faults.values()) / max(limits.values()))
    figures = (
        f"the limit is at least {min(room):.2f} times a healthy gap, and a fault {min(excess):.2f} times the limit"
    )
    verdict(figures, "both above 1", min(room + excess) > 1)


if __name__ == "__main__":
    main()
