"""Mutation and crossover of pipelines."""
