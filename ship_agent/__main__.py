from ship_agent.commands import main

main(prog_name="hawser-ship")
