name: slurm # a SLURM job, or an array for a sweep
nodes: 1 # the number of nodes for each job
nproc: 1 # ranks on each node
gpus: null # GPUs on each node; null is one for each rank with accelerator=cuda, and otherwise none
cpus: null # CPUs for each rank; null is the cluster's default
memory: null # the memory on each node, such as 16G; null is the cluster's default
minutes: 60 # the time limit, near which a job saves and requeues itself
grace: 120 # seconds before the time limit at which a job is told to save
timeout: 600 # seconds for which a rank may be frozen before the job ends
partition: null # the partition to submit to; null is the cluster's default
account: null # the account to charge; null is your default one
qos: null # quality of service; null is the cluster's default
constraint: null # features that the nodes must have
setup: [] # shell lines that run before the ranks start, such as "module load cuda"
parallel: 256 # jobs of a sweep that may run at once
wait: false # follow the jobs until they end
dry_run: false # print the script, and submit nothing
