"""Mixed-effects formulas: from text to terms, to design matrices, to sample sites."""
