"""Draft heads: MTP and EAGLE-3, which draft tokens from the hidden states of the target model."""
