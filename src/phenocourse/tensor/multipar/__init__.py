"""MultiPar: phenotypes learnt together with the outcomes that they predict."""
