/* The process in which a plug-in runs: `reknit-buffers --host-plugin PATH ARGUMENT`.
 *
 * On a channel it takes one ShareValues for each share, in order and cut down to the plug-in's own
 * buffers. It answers with Values, or with an End that gives the reason and is its last word. */
#ifndef REKNIT_BUFFERS_PLUGIN_HOST_H
#define REKNIT_BUFFERS_PLUGIN_HOST_H

#define PLUGIN_HOST_OPTION "--host-plugin"

enum { PLUGIN_HOST_CHANNEL = 3 }; /* the descriptor */

/* Serves until the channel ends. Returns an exit status. */
int plugin_host_run(const char *path, const char *argument);

#endif
