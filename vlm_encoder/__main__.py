from vlm_encoder.cli.app import main

main()
