"""`Model.explain`: reports on a call's factors, nested calls and costs."""
