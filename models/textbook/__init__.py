"""The models of *Probabilistic Language Understanding* (Scontras, Tessler and Franke), one per module.

>>> from gricean.models.textbook import scalar_implicature
>>> print(f"{scalar_implicature.pragmatic_listener('some').prob(3):.4f}")
0.1111
"""
