/* How a service is started, and what it tells the supervisor that started it. */
#ifndef REKNIT_IO_LIFELINE_H
#define REKNIT_IO_LIFELINE_H

/* For services and workers: the text of settings_dump. */
#define ENV_SETTINGS "REKNIT_RUN_SETTINGS"
/* For workers: the reducer's channel, a name that a replacement keeps, and a number from 0 among
 * the workers that this supervisor starts, which picks the GPU. */
#define ENV_CHANNEL "REKNIT_RUN_CHANNEL"
#define ENV_WORKER "REKNIT_RUN_WORKER"
#define ENV_ORDINAL "REKNIT_RUN_ORDINAL"
/* For workers, in decimal: how often all ranks have been restarted, and how many workers the
 * supervisor runs on their host. */
#define ENV_ATTEMPT "REKNIT_RUN_ATTEMPT"
#define ENV_HOST_WORKER_COUNT "REKNIT_RUN_HOST_WORKER_COUNT"
/* A worker of fixed rank exits with this to have all ranks restarted, after a fault from which it
 * cannot recover alone. Its last line gives the reason. */
enum { EXIT_RESTART_RANKS = 75 };
/* For workers of `reknit launch`, set to 1; the second if the first all-gather assigns ranks. */
#define ENV_LAUNCH "REKNIT_RUN_LAUNCH"
#define ENV_DYNAMIC_RANKS "REKNIT_RUN_DYNAMIC_RANKS"
/* For the Python package's runner: the path of the import plan, and, in the fork server only, the
 * descriptor of its socket. */
#define ENV_IMPORT_PLAN "REKNIT_RUN_IMPORT_PLAN"
#define ENV_FORK_SERVER "REKNIT_RUN_FORK_SERVER"
/* For workers: the settings' `named`, in decimal. */
#define ENV_NAMED "REKNIT_RUN_NAMED"
/* For workers on GPUs. NCCL's default of 128 KiB costs the fixed tree a seventh over a network, and
 * only the environment can change it. */
#define ENV_NCCL_CHUNK "NCCL_P2P_NET_CHUNKSIZE"
#define NCCL_CHUNK_BYTES "524288"

/* Services take these options; those that they have no use for are accepted too.
 *
 *   --name NAME          for logs and the history
 *   --membership ADDRESS where membership listens
 *   --secret FILE
 *   --dir DIR            the job's run directory; a reducer without it keeps no checkpoints
 *   --from HOST          without --dir: the address of this machine that reaches membership
 *   --channel NAME       where a reducer listens for workers
 *   --keeper             a reducer that is only there to keep the checkpoints
 *   --lifeline FD        a channel to the supervisor
 *
 * On the lifeline go Progress (at least four times a lease), Reload (the settings now in effect)
 * and End. After End a service stays, to tell latecomers, until it is killed. A service that cannot
 * start sends End and exits. SIGTERM asks membership to checkpoint and stop the job, and a reducer
 * to drain its host. An End from the supervisor asks a reducer to have the whole job fail. */

#endif
