from sglang_ep.cli.main import main

main()
