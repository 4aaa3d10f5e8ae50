from kvmesh_cli.main import main

main()
