from tests.support import analysed, planned


def parameters(dtype="float32", **nodes):
    """The plan of a model that is only tensors: `name=(shape, init)`."""
    held = [
        {"id": name, "type": "Parameter", "params": {"shape": shape}, "init": init}
        for name, (shape, init) in nodes.items()
    ]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B"]}}, "nodes": [*held, {"type": "Identity", "inputs": "x"}]}
    return planned(spec, dtype=dtype)


def chain(*nodes, shape=("B", 8), input_dtype=None, **options):
    x = {"shape": list(shape)} | ({"dtype": input_dtype} if input_dtype else {})
    return planned({"modelkiln": 1, "inputs": {"x": x}, "nodes": list(nodes)}, **options)


def linear(name, width, **more):
    return {"id": name, "type": "Linear", "params": {"out_features": width}, **more}


def tied(vocabulary=11):
    embed = {"id": "embed", "type": "Embedding", "params": {"num_embeddings": vocabulary, "embedding_dim": 4}}
    head = linear("head", vocabulary, tie={"weight": "embed.weight"})
    return chain(embed, head, shape=("B", "T"), input_dtype="int64")


def holding(kind, init=None, **params):
    """The spec of a model that gives one Parameter or Buffer, `t`, after its input."""
    held = {"id": "t", "type": kind, "params": params, "init": init}
    return {"modelkiln": 1, "inputs": {"x": ["B"]}, "nodes": [held], "outputs": {"same": "x", "held": "t"}}


def told(spec, **options):
    return [f"{each.code}: {each.message}" for each in analysed(spec, **options).diagnostics]
