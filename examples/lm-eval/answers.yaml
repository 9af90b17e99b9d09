# Model-written questions, answered by greedy generation after three examples.
task: answers
dataset_path: json
dataset_kwargs: {data_files: {test: answers.jsonl}}
test_split: test
fewshot_split: test
num_fewshot: 3
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs: {until: ["\n", "."], do_sample: false, max_gen_toks: 24}
filter_list:
  - name: trimmed
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}
metadata: {version: 1}
