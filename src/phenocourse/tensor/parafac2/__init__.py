"""Parafac2: the unsupervised family, in NumPy, since its fits are shorter than a compile."""
