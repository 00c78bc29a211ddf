from pathlib import Path

BROKEN = Path(__file__).with_name("broken.yaml")
MARKUP = "</script><img src=x onerror=document.title=1>&amp;$data]]>"


def model(nodes, **more):
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4]}}, "nodes": nodes, **more}


def linear(name, **more):
    return {"id": name, "type": "Linear", "params": {"out_features": 4}, **more}


def chain(length):
    return model([linear(f"n{index}") for index in range(length)])


def with_markup():
    """Markup in each place from which a user's text reaches a drawing."""
    nodes = [
        {"id": "<b>id</b>", "type": "Inner", "doc": MARKUP, "params": {"note": MARKUP}},
        {"id": "lost", "type": "<i>type</i>"},
    ]
    inner = {"params": {"note": ""}, "nodes": [linear("<u>inner</u>")]}
    return model(nodes, name=MARKUP, blocks={"Inner": inner}, outputs={"<s>out</s>": "<b>id</b>"})
