from eaves.cli import app

app(prog_name="eaves")
