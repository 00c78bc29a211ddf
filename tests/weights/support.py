from tests.support import planned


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
