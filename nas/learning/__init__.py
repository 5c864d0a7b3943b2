"""How a supernet and its architecture learn, in one stage and from one to the next."""
