from tocsin_cli.main import app

app(prog_name="tocsin")
