# Each has the state-dict keys, the initial distributions and the results of its PyTorch Geometric namesake.
blocks:
  gcn:
    role: graph_conv
    doc: Sums over a node and its neighbours, scaled by the square roots of their degrees (GCNConv).
    params: {in_dim: {type: int}, out_dim: {type: int}}
    inputs:
      x: {shape: [N, $in_dim]}
      edge_index: {shape: [2, E], dtype: int64}
    nodes:
      - {id: bias, type: Parameter, params: {shape: [$out_dim]}}
      - {id: lin, type: Linear, inputs: x, params: {out_features: $out_dim, bias: false}, init: {weight: xavier_uniform}}
      - id: edges
        expr: with_self_loops(edge_index, N)
      - id: scale
        doc: Counted in integers, since bfloat16 stops counting at 256.
        expr: rsqrt(scatter_add(zeros([N], dtype=int64), 0, edges[1], ones_like(edges[1])))
      - id: weights
        expr: type_as(index_select(scale, 0, edges[0]) * index_select(scale, 0, edges[1]), lin)
      - id: summed
        expr: index_add(zeros_like(lin), 0, edges[1], index_select(lin, 0, edges[0]) * weights[:, None])
      - expr: summed + bias
  sage:
    role: graph_conv
    doc: Adds a dense layer of the neighbours' mean to one of the node itself (SAGEConv).
    params: {in_dim: {type: int}, out_dim: {type: int}}
    inputs:
      x: {shape: [N, $in_dim]}
      edge_index: {shape: [2, E], dtype: int64}
    nodes:
      - id: degree
        expr: scatter_add(zeros([N], dtype=int64), 0, edge_index[1], ones_like(edge_index[1]))
      - id: summed
        expr: index_add(zeros_like(x), 0, edge_index[1], index_select(x, 0, edge_index[0]))
      - id: averaged
        expr: summed / clamp(degree, min=1)[:, None]
      - {id: lin_l, type: Linear, params: {out_features: $out_dim}}
      - {id: lin_r, type: Linear, inputs: x, params: {out_features: $out_dim, bias: false}}
      - expr: lin_l + lin_r
  gat:
    role: graph_conv
    doc: Attends over a node and its neighbours (GATConv).
    params:
      in_dim: {type: int}
      out_dim: {type: int}
      heads: 1
      concat: {default: true, doc: "Whether the heads share out_dim among them, or are each that wide and averaged."}
      dropout: {default: 0.0, doc: "Of attention weights, in training."}
      negative_slope: 0.2
    inputs:
      x: {shape: [N, $in_dim]}
      edge_index: {shape: [2, E], dtype: int64}
    nodes:
      - id: lin
        type: Linear
        inputs: x
        params: {out_features: $(out_dim if concat else heads * out_dim), bias: false}
        init: {weight: xavier_uniform}
      - id: features
        expr: unflatten(lin, -1, [heads, -1])
        expect: [N, $heads, C]
      - id: att_src
        type: Parameter
        params: {shape: [1, $heads, $C]}
        init: {name: uniform, a: $(-sqrt(6 / (heads + C))), b: $(sqrt(6 / (heads + C)))}
      - id: att_dst
        type: Parameter
        params: {shape: [1, $heads, $C]}
        init: {name: uniform, a: $(-sqrt(6 / (heads + C))), b: $(sqrt(6 / (heads + C)))}
      - {id: bias, type: Parameter, params: {shape: [$out_dim]}}
      - id: edges
        expr: with_self_loops(edge_index, N)
      - id: scores
        expr: index_select(sum(features * att_src, -1), 0, edges[0]) + index_select(sum(features * att_dst, -1), 0, edges[1])
      - id: weights
        expr: dropout(segment_softmax(leaky_relu(scores, negative_slope), edges[1], N), dropout)
      - id: summed
        expr: index_add(zeros_like(features), 0, edges[1], index_select(features, 0, edges[0]) * weights[:, :, None])
      - expr: (flatten(summed, 1) if concat else mean(summed, 1)) + bias
