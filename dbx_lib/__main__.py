from dbx_lib.cli import main

main()
