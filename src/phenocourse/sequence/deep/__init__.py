"""The Deep Markov Model."""
