/* The commands of `reknit`. Each takes its own arguments and returns an exit status. */
#ifndef REKNIT_CLI_COMMANDS_H
#define REKNIT_CLI_COMMANDS_H

int command_run(int argc, char **argv);
int command_stop(int argc, char **argv);
int command_launch(int argc, char **argv);
int command_status(int argc, char **argv);
int command_report(int argc, char **argv);
int command_reload(int argc, char **argv);
int command_check(int argc, char **argv);
int command_plan(int argc, char **argv);
int command_bench(int argc, char **argv);

#endif
