from perdure.cli import main

main(prog_name="perdure")
