"""Each of these takes away one thing that equal bits need, to show that the tests would notice."""

from reknit import _attributes, _codec, _compute, _extras, _random, _replica, _training


def nothing(*_arguments):
    pass


def no_seeds():
    _random.seed_all = nothing
    _training.Loader.load_checked = lambda loader, order: loader.load(order, ())


def no_seeds_for_numpy():
    seed = _random._seed
    _random._seed = lambda one, number: "numpy" in repr(one) or seed(one, number)


def gradients_stay():
    _training.Gradients.clear = nothing


def no_flags():
    _replica.Replica.set_flags = nothing


def no_optimizer_state():
    _extras.Extras._load_optimizer = nothing


def row_major_state():
    decode = _codec.Decoder._decode_tensor
    _codec.Decoder._decode_tensor = lambda *arguments: decode(*arguments).contiguous()


def no_attributes():
    _attributes.Attributes.keep_changes = lambda _: []


def no_priming():
    _training.GradScaler = type("Other", (), {})


def automatic_shapes():
    _compute.pin_kernels = nothing
