"""Specs with many constraints. Each maker takes a count, and gives a spec and the `sizes` to analyse it with."""


def spec(shapes, nodes, **keys):
    nodes = [{"id": f"n{n}", **(node if isinstance(node, dict) else {"expr": node})} for n, node in enumerate(nodes)]
    inputs = {f"x{n}": {"shape": shape} for n, shape in enumerate(shapes)}
    outputs = {node["id"]: node["id"] for node in nodes}
    return {"modelkiln": 1, "name": "many", "inputs": inputs, "nodes": nodes, "outputs": outputs} | keys


def singles(count):
    return [[f"A{n}"] for n in range(count)]


def pairs(count):
    return [[f"A{n}", f"B{n}"] for n in range(count)]


def reshapes(count):
    return spec(pairs(count), [f"reshape(x{n}, [-1, 6])" for n in range(count)]), {}


def reshapes_with_one_batch(count):
    return spec([["B", f"A{n}"] for n in range(count)], [f"reshape(x{n}, [-1, 6])" for n in range(count)]), {}


def divisors(count):
    return spec(pairs(count), [f"reshape(x{n}, [-1, {n + 2}])" for n in range(count)]), {}


def divisors_of_symbols(count):
    nodes = [f"reshape(x{n}, [-1, {n + 2}])" for n in range(count)]
    return spec(singles(count), nodes), {}


def divisors_of_one_product(count):
    return spec(pairs(1), [f"reshape(x0, [-1, {n + 2}])" for n in range(count)]), {}


def divisors_of_one_symbol(count):
    return spec(singles(1), [f"reshape(x0, [-1, {n + 2}])" for n in range(count)]), {}


def inequalities(count):
    return spec(pairs(count), [f"flatten(x{n})[{n + 1}]" for n in range(count)]), {}


def rising_batch(count):
    nodes = [text for n in range(count) for text in (f"flatten(x{n})[{9 * count}]", f"x{n}[{n + 1}]")]
    return spec([["B", f"A{n}"] for n in range(count)], nodes), {}


def chain(count):
    return spec(singles(count + 1), [f"x{n} + x{n + 1}" for n in range(count)]), {}


def chain_backwards(count):
    return spec(singles(count + 1), [f"x{n} + x{n + 1}" for n in reversed(range(count))]), {}


def chain_with_offsets(count):
    return spec(singles(count + 1), [f"x{n} + x{n + 1}[1:]" for n in reversed(range(count))]), {}


def chain_of_inequalities(count):
    return spec(singles(count + 1), [f"x{n + 1}[size(x{n}, 0)]" for n in range(count)]), {}


def reshapes_then_chain(count):
    nodes = [f"reshape(x{n}, [-1, 6])" for n in range(count)] + [f"x{n} + x{n + 1}" for n in range(count - 1)]
    return spec(pairs(count), nodes), {}


def expectations(count):
    nodes = [{"expr": f"flatten(x{n})", "expect": [12]} for n in range(count)]
    return spec(pairs(count), nodes), {}


def named_expectations(count):
    nodes = [{"expr": f"relu(x{n})", "expect": [f"C{n}", f"$(2 * C{n})"]} for n in range(count)]
    return spec(pairs(count), nodes), {}


def new_tensors(count):
    return spec(singles(count), [f"zeros([A{n}])[3]" for n in range(count)]), {}


def uses_of(block, count):
    return spec(pairs(count), [{"type": "b", "inputs": f"x{n}"} for n in range(count)], blocks={"b": block}), {}


def contracts(count):
    return uses_of({"inputs": {"x": {"shape": ["N", "N"]}}, "nodes": [{"expr": "reshape(x, [-1, 2])"}]}, count)


def misconfigured_blocks(count):
    nodes = [{"expr": "reshape(x, [-1, 6])"}, {"type": "Linear", "params": {"in_features": 5, "out_features": 1}}]
    return uses_of({"inputs": {"x": {"shape": ["N", "M"]}}, "nodes": nodes}, count)


def sized(make, value):
    def with_sizes(count):
        made, _ = make(count)
        return made, {name: value for each in made["inputs"].values() for name in each["shape"]}

    return with_sizes


def unknown_sizes(count):
    return reshapes(count)[0], {f"C{n}": 6 for n in range(count)}


def unmeetable(count):
    """Every other constraint contradicts the first, which only a search shows."""
    nodes = [f"zeros([size(x0, 0) + {n + 1} * size(x0, 1)])[{n}]" for n in range(count)]
    nodes[1::2] = [f"flatten(x0)[{5000 + n}]" for n in range(count // 2)]
    return spec(pairs(1), ["zeros([4000])[size(x0, 0) * size(x0, 1)]", *nodes]), {}


def unmeetable_among_slopes(count):
    nodes = [f"zeros([size(x0, 0) + {n} * size(x0, 1)])[{n * n + n}]" for n in range(2, count // 2 + 2)]
    return spec(pairs(1), nodes + [f"zeros([{n + 3}])[size(x0, 0) * size(x0, 1)]" for n in range(count // 2)]), {}


def unmeetable_remainders(count):
    size = "size(x0, 0) * size(x0, 1)"
    return spec(pairs(1), [f"reshape(zeros([{size} + {n}]), [-1, 4])" for n in range(count)]), {}


def unmeetable_on_distinct_symbols(count):
    nodes = [{"expr": f"flatten(x{n})", "expect": [size]} for n in range(count) for size in (12, 13)]
    return spec(pairs(count), nodes), {}


VALID = {
    make.__name__: make
    for make in (
        reshapes,
        reshapes_with_one_batch,
        divisors,
        divisors_of_symbols,
        inequalities,
        rising_batch,
        chain,
        chain_backwards,
        chain_with_offsets,
        chain_of_inequalities,
        reshapes_then_chain,
        expectations,
        named_expectations,
        new_tensors,
        contracts,
    )
} | {f"sized_{make.__name__}": sized(make, 6) for make in (reshapes, reshapes_with_one_batch, chain_backwards)}

INVALID = {
    make.__name__: make
    for make in (
        unmeetable,
        unmeetable_among_slopes,
        unmeetable_remainders,
        unmeetable_on_distinct_symbols,
        divisors_of_one_product,
        divisors_of_one_symbol,
        misconfigured_blocks,
        unknown_sizes,
    )
} | {"wrong_sizes": sized(reshapes, 5)}
