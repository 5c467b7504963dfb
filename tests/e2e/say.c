/* A module that makes the kernel log a line as its own, which no process can do:
 *
 *     echo TEXT >/sys/module/say/parameters/line
 *
 * The parameter `times` is how often it logs that line.
 */
#include <linux/module.h>

static unsigned int times = 1;
module_param(times, uint, 0600);

static int say(const char *text, const struct kernel_param *parameter) {
    for (unsigned int i = 0; i < times; i++) printk(KERN_WARNING "%s", text);
    return 0;
}

static const struct kernel_param_ops line = {.set = say};
module_param_cb(line, &line, NULL, 0200);

/* The build insists on this line. The kernel has no name for the Apache licence. */
MODULE_LICENSE("Apache-2.0");
