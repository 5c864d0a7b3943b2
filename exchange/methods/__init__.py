"""Alternatives to plain gradient averaging: local SGD, compression, a parameter server and more.

`--help-exchange` lists their flags. A run that uses none of them does not import this package.
"""
