modelkiln: 1
name: vae
doc: A variational autoencoder. It decodes a sample of the posterior in training, and its mean in eval mode.
params:
  in_dim: 784
  latent_dim: 20
  encoder: {role: mlp, default: {name: mlp, hidden_dims: [400]}}
  decoder: {role: mlp, default: {name: mlp, hidden_dims: [400]}}
inputs:
  x: {shape: [B, $in_dim]}
nodes:
  - {id: encode, type: $encoder, params: {out_dim: $(2 * latent_dim)}}
  - id: mu
    expr: encode[:, :latent_dim]
  - id: log_var
    expr: encode[:, latent_dim:]
  - id: z
    expr: mu + exp(log_var / 2) * randn_like(mu) if training else mu
  - {id: decode, type: $decoder, params: {out_dim: $in_dim}}
  - id: divergence
    doc: From the standard normal prior, for each example.
    expr: sum(mu ** 2 + exp(log_var) - log_var - 1, -1) / 2
outputs:
  reconstruction: {value: decode, shape: [B, $in_dim]}
  mean: {value: mu, shape: [B, $latent_dim]}
  log_variance: {value: log_var, shape: [B, $latent_dim]}
  kl: {value: divergence, shape: [B]}
