"""`Model.over`: one batched distribution for a table of rows."""
