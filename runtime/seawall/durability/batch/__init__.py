"""The engine of `seawall run` and `runtime.map`: lines become jobs, whose answers are kept."""
