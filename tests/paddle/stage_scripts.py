"""Lines that tests put into the example script, to make it load, evaluate and save, rightly or wrongly."""

BUILD = "    trainer = Trainer("
TRAIN = "    trainer.train()\n"
SAVE = "    trainer.save_model()\n"
DATA = "train_dataset=Corpus(config)"


def before(anchor, lines):
    return anchor, "".join(f"    {line}\n" for line in lines.splitlines()) + anchor


def loading(position):
    """Set the head from a fixed array, of which each rank takes the slice at `position`."""
    return before(
        BUILD,
        "whole = np.random.default_rng(7).standard_normal((16, 20), np.float32)\n"
        "parts = np.split(whole, max(args.tensor_parallel_degree, 1), axis=1)\n"
        f"model.lm_head.weight.set_value(parts[{position}].copy())",
    )


def initialising(draw):
    return before(BUILD, f"head = model.lm_head.weight\n{draw}")


def sampling(replicas="self.args.dataset_world_size", rank="self.args.dataset_rank", rows="1000"):
    subclass = f"""\
class Trainer(Trainer):
    def _get_train_sampler(self):
        size = self.args.per_device_train_batch_size
        return paddle.io.DistributedBatchSampler(range({rows}), size, {replicas}, {rank}, shuffle=True)
"""
    return "@dataclass\n", f"{subclass}\n@dataclass\n"


def streaming(rows):
    stream = f"""\
class Stream(paddle.io.IterableDataset):
    def __init__(self, corpus):
        self.corpus = corpus

    def __iter__(self):
        rank = paddle.distributed.get_rank()
        return (self.corpus[row] for row in {rows})


def main():
"""
    return ("def main():\n", stream), (DATA, "train_dataset=Stream(Corpus(config))")


def dropping(forward):
    """Drop the final norm's output, which every tp rank holds whole."""
    return before(
        BUILD,
        "from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker as tracker\n"
        "from paddle.distributed.fleet.utils import recompute\n"
        "model.llama.norm.drop = drop = paddle.nn.Dropout(0.3)\n"
        f"def forward(layer, inputs, x):\n    {forward}\n"
        "model.llama.norm.register_forward_post_hook(forward)",
    )
