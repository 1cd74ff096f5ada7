profile: medium
data: download
model_type: medium
epochs: 0
confirm: false
deadline: 172800
