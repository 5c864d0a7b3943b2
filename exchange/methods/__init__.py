"""The methods behind --help-exchange. A run that asks for none of them imports none of this."""
