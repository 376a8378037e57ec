"""The fence round the code that edits traced functions, or works round XLA. It imports JAX.

It reads JAX's intermediate form, which any release may change. A change that stopped a rewrite
would cost only speed and go unseen, so `smcx/tests/tracing` asserts that each one takes effect.
"""
